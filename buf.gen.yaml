# Stubs for Node: buf generate. For another language, name its plug-in instead.
version: v2
inputs:
  - directory: protos
    paths: [protos/triptych/v1]
plugins:
  - local: protoc-gen-es
    out: gen
    opt: [target=js+dts, import_extension=js]
