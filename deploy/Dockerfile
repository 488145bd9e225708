# From the repository's root: docker build --file deploy/Dockerfile --tag keelkv .
FROM rust:1.100-slim-trixie AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked --bin keelkv \
    && strip --strip-debug target/release/keelkv \
    && mkdir -p /out/data \
    && mv target/release/keelkv /out/

# The C library and little else: no shell, and no package manager.
FROM gcr.io/distroless/cc-debian13:nonroot
COPY --from=build /out/keelkv /usr/local/bin/keelkv
COPY --from=build --chown=65532:65532 /out/data /data
USER 65532:65532
WORKDIR /data
VOLUME /data
EXPOSE 6379 16379
ENTRYPOINT ["/usr/local/bin/keelkv"]
