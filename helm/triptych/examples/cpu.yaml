# Pictures and speech on CPUs, with two of everything that computes.
models:
  - name: vision
    model: HuggingFaceTB/SmolVLM-256M-Instruct
    settings:
      mm-processor-kwargs: {size: {longest_edge: 1024}}
  - name: speech
    model: openai/whisper-base
    servedModelNames: [whisper-1]
encoder:
  replicas: 2
  resources:
    requests: {cpu: 4, memory: 2Gi}
    limits: {cpu: 4, memory: 2Gi}
decoder:
  replicas: 2
  resources:
    requests: {cpu: 4, memory: 3Gi}
    limits: {cpu: 4, memory: 3Gi}
