# Targets: cpu (the default), cpu-offline, cuda and cuda-offline. The offline ones hold the backbones.

FROM rust:1.95-bookworm AS build-cpu
WORKDIR /src
COPY . .
RUN cargo build --release --locked --package edic

FROM nvidia/cuda:13.0.1-devel-ubuntu24.04 AS build-cuda
COPY --from=rust:1.95-bookworm /usr/local/rustup /usr/local/rustup
COPY --from=rust:1.95-bookworm /usr/local/cargo /usr/local/cargo
# hadolint ignore=DL3008
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates
# 80 is the A100, whose kernels also run on later cards.
ARG CUDA_COMPUTE_CAP=80
ENV RUSTUP_HOME=/usr/local/rustup CARGO_HOME=/usr/local/cargo PATH=/usr/local/cargo/bin:$PATH
WORKDIR /src
COPY . .
RUN cargo build --release --locked --package edic --features cuda

# A scan downloads the backbones and checks them against the bundle.
FROM build-cpu AS backbone
RUN HF_HOME=/downloaded target/release/edic scan /dev/null

FROM rust:1.95-bookworm AS cache-folder
RUN mkdir /empty

FROM nvidia/cuda:13.0.1-runtime-ubuntu24.04 AS cuda
COPY --from=build-cuda /etc/ssl/certs /etc/ssl/certs
COPY --from=build-cuda /src/target/release/edic /usr/local/bin/edic
COPY --from=cache-folder --chown=65532:65532 /empty /cache
USER 65532:65532
ENV HF_HOME=/cache EDIC_LISTEN=0.0.0.0:8080
EXPOSE 8080
ENTRYPOINT ["edic"]
CMD ["serve"]

FROM cuda AS cuda-offline
COPY --from=backbone /downloaded /backbone
ENV HF_HOME=/backbone HF_HUB_OFFLINE=1

FROM gcr.io/distroless/cc-debian12:nonroot AS cpu
COPY --from=build-cpu /src/target/release/edic /usr/local/bin/edic
COPY --from=cache-folder --chown=65532:65532 /empty /cache
USER 65532:65532
ENV HF_HOME=/cache EDIC_LISTEN=0.0.0.0:8080
EXPOSE 8080
ENTRYPOINT ["edic"]
CMD ["serve"]

FROM cpu AS cpu-offline
COPY --from=backbone /downloaded /backbone
ENV HF_HOME=/backbone HF_HUB_OFFLINE=1

FROM cpu
