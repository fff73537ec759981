FROM rust:1.95-trixie AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked --package lazuli

FROM debian:trixie-slim
# The disk driver formats, checks and mounts with these, and with the base image's blkid and mount.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates btrfs-progs e2fsprogs xfsprogs \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /source/target/release/lazuli /usr/local/bin/
# Upstream's charts start the binary under these names.
RUN ln -s lazuli /usr/local/bin/cloud-controller-manager \
    && ln -s lazuli /usr/local/bin/cloud-node-manager \
    && ln -s /usr/local/bin/lazuli /azurediskplugin
ENTRYPOINT ["lazuli"]
