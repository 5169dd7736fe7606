# Builds the module and the tool, and adds them to an official image that is based on Debian 12 or
# later. See docs/install.md.
#
#   docker build -t safestr --build-arg SERVER=valkey/valkey:9.1 .
ARG SERVER=redis:7.4

FROM rust:1-bookworm AS build
WORKDIR /src
COPY . .
RUN make install DESTDIR=/stage PREFIX=/usr/local

FROM ${SERVER}
COPY --from=build /stage/usr/local /usr/local
# Each image's entry point puts its own server before options or a .conf file.
CMD ["--loadmodule", "/usr/local/lib/safestr/libsafestr.so"]
