FROM rust:1.95-trixie AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked --package lazuli

FROM debian:trixie-slim
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /source/target/release/lazuli /usr/local/bin/
# cloud-provider-azure's chart starts the binary under these names.
RUN ln -s lazuli /usr/local/bin/cloud-controller-manager \
    && ln -s lazuli /usr/local/bin/cloud-node-manager
ENTRYPOINT ["lazuli"]
