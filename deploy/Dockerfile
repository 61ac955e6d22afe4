# deploy/release builds this. By hand, from the repository's root: docker build -f deploy/Dockerfile -t linkmap .
ARG BASE=docker.io/library/rust:1.95-bookworm
FROM $BASE AS build
WORKDIR /src
COPY . .
# Built in one command, each program would get the features that the others need of the crates that they share.
RUN cargo build --release --locked -p linkmap-sidecar \
 && cargo build --release --locked -p linkmap-plugin \
 && cargo build --release --locked -p linkmap-manager \
 && cargo build --release --locked -p kubectl-linkmap \
 && deploy/image-root target/release /image \
 && install -D -t /programs /image/usr/local/bin/* target/release/kubectl-linkmap

# The release's archive has these. The nodes have no use for the kubectl plugin, so the image lacks it.
FROM scratch AS programs
COPY --from=build /programs /

FROM scratch
COPY --from=build /image /
# NVIDIA's runtime puts nvidia-smi in /usr/bin, for `linkmap-plugin verify`.
ENV PATH=/usr/local/bin:/usr/bin
ENTRYPOINT ["/usr/local/bin/linkmap-sidecar"]
