# docker build --target cpu .   or   --target cuda
FROM python:3.11-slim AS base
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PATH=/opt/triptych/bin:$PATH
RUN python -m venv /opt/triptych
WORKDIR /source
COPY constraints.txt ./

FROM base AS cpu-build
RUN pip install --constraint constraints.txt --no-deps --index-url https://download.pytorch.org/whl/cpu torch
COPY . .
RUN pip install --constraint constraints.txt .

# PyPI's torch brings the CUDA libraries and Triton with it. flash-attn would need nvcc, and is left out.
FROM base AS cuda-build
COPY . .
RUN pip install --constraint constraints.txt .

FROM python:3.11-slim AS runtime
# For PDFs that do not embed their fonts.
RUN apt-get update && apt-get install -y --no-install-recommends fonts-liberation fonts-droid-fallback \
    && rm -r /var/lib/apt/lists
RUN useradd --uid 10001 --home-dir /tmp triptych && install -d -o triptych /models /cache
ENV PATH=/opt/triptych/bin:$PATH TRIPTYCH_HOST=0.0.0.0 HF_HOME=/models XDG_CACHE_HOME=/cache
USER 10001
WORKDIR /tmp
EXPOSE 8000 50051
ENTRYPOINT ["triptych"]
CMD ["--help"]

FROM runtime AS cuda
# Triton compiles its launchers with a C compiler.
USER root
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -r /var/lib/apt/lists
USER 10001
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility TRITON_CACHE_DIR=/cache/triton
# GKE mounts the driver here without telling ldconfig. The loader and Triton's linker both read this variable.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
COPY --from=cuda-build /opt/triptych /opt/triptych

FROM runtime AS cpu
COPY --from=cpu-build /opt/triptych /opt/triptych
