# The router. From the repository's root: docker build -f deploy/Dockerfile -t warmroute:0.1.0 .
# The base must be Debian 13 or later, which has Valkey.
ARG BASE_IMAGE=python:3.13-slim-trixie

FROM ${BASE_IMAGE} AS build
WORKDIR /usr/src/warmroute
COPY . .
RUN python3 -m venv /opt/warmroute \
    && /opt/warmroute/bin/pip install --no-cache-dir --constraint constraints.txt .

FROM ${BASE_IMAGE}
# Valkey holds the index of a router that is given no --redis.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends valkey-server \
    && rm -rf /var/lib/apt/lists/* \
    && groupadd --gid 10001 warmroute \
    && useradd --uid 10001 --gid 10001 --home-dir /tmp --shell /usr/sbin/nologin warmroute
COPY --from=build /opt/warmroute /opt/warmroute
# Tokenizers are downloaded into HOME, so /tmp is all that needs to be writable.
ENV PATH=/opt/warmroute/bin:${PATH} HOME=/tmp
# By number, so that Kubernetes can tell that it is not root.
USER 10001:10001
EXPOSE 8000 8001
ENTRYPOINT ["warmroute"]
