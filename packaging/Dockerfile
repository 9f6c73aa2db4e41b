# From the root of the checkout: docker build -f packaging/Dockerfile -t hedgerow .

FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked --package hedgerow-cli

FROM debian:bookworm-slim
RUN useradd --uid 10001 --user-group --no-create-home --shell /usr/sbin/nologin hedgerow \
    && install -d -o hedgerow -g hedgerow -m 700 /var/lib/hedgerow
COPY --from=build /source/target/release/hedgerow /usr/local/bin/
COPY LICENSE /usr/share/doc/hedgerow/
USER 10001:10001
WORKDIR /var/lib/hedgerow
VOLUME /var/lib/hedgerow
EXPOSE 6379 7000 8080
ENTRYPOINT ["hedgerow"]
# Old data is renamed beside the new, so the data lies below the mount point.
CMD ["serve", "/etc/hedgerow", "--data", "/var/lib/hedgerow/data", \
     "--peer-listen", "0.0.0.0:7000", "--http", "0.0.0.0:8080", \
     "--redis", "0.0.0.0:6379", "--require-auth"]
