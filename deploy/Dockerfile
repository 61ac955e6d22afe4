# From the repository's root: docker build -f deploy/Dockerfile -t linkmap:0.1.0 .
FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo build --release --locked -p linkmap-sidecar -p linkmap-plugin -p linkmap-manager \
 && deploy/image-root target/release /image

FROM scratch
COPY --from=build /image /
# NVIDIA's runtime puts nvidia-smi in /usr/bin, for `linkmap-plugin verify`.
ENV PATH=/usr/local/bin:/usr/bin
ENTRYPOINT ["/usr/local/bin/linkmap-sidecar"]
