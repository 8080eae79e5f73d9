# From the repository's root: docker build --file docker/Dockerfile --tag walpost .

FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry --mount=type=cache,target=/src/target \
    docker/dist && mkdir /unpacked && tar --extract --file dist/*.tar.gz --directory /unpacked --strip-components 1

# With --target tarball --output dist, the tarball that holds the image's very binary.
FROM scratch AS tarball
COPY --from=build /src/dist /

FROM gcr.io/distroless/cc-debian12:nonroot
LABEL org.opencontainers.image.title="walpost" \
      org.opencontainers.image.description="Relays outbox events from PostgreSQL's WAL to Kafka, exactly once" \
      org.opencontainers.image.licenses="MIT OR Apache-2.0"
COPY --from=build /unpacked /usr/local
USER 65532:65532
ENV WALPOST_HTTP=0.0.0.0:9464
EXPOSE 9464
ENTRYPOINT ["/usr/local/bin/walpost"]
CMD ["run"]
