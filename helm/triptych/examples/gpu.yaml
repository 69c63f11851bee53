# Encoders and decoders on GPUs. This has not run on one: see docs/gpu.md.
models:
  - name: vision
    model: HuggingFaceTB/SmolVLM-256M-Instruct
    encoder: &gpu
      gpus: 1
      image: {tag: 0.2.0-cuda}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      autoscaling: {enabled: true}
    decoder: *gpu
  # Its stages share one card.
  - name: speech
    model: openai/whisper-base
    onePod: true
    pod: *gpu
modelCache: {create: true}
serviceMonitor: {enabled: true}
