# The server's image with Ray, for the servers and for every Ray node: see docs/deploying.md.
ARG BASE_IMAGE=calibfeed:0.1.0
FROM ${BASE_IMAGE}

USER root
# KubeRay's probes ask Ray's agent, which is in `default`, with wget.
RUN apt-get update && apt-get install --yes --no-install-recommends wget && rm -rf /var/lib/apt/lists/*
RUN pip install --no-cache-dir --constraint /src/requirements/server.txt "ray[client,default]==2.61.0"
USER 10001
