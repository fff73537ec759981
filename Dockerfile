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
# Upstream's charts and the distributions start the binary under these names.
RUN for path in /azurediskplugin /usr/bin/azurediskplugin \
      /usr/bin/azure-cloud-controller-manager /usr/bin/azure-cloud-node-manager \
      /usr/local/bin/cloud-controller-manager /usr/local/bin/azure-cloud-controller-manager \
      /usr/local/bin/cloud-node-manager /usr/local/bin/health-probe-proxy /usr/local/bin/acr-credential-provider; \
    do ln -s /usr/local/bin/lazuli "$path"; done
ENTRYPOINT ["lazuli"]
