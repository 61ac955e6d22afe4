# From the repository's root: docker build -f deploy/Dockerfile -t linkmap:0.1.0 .
FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo build --release --locked -p linkmap-sidecar -p linkmap-plugin -p linkmap-manager \
 && deploy/image-root target/release /image

FROM scratch
COPY --from=build /image /
ENV PATH=/usr/local/bin
ENTRYPOINT ["/usr/local/bin/linkmap-sidecar"]
