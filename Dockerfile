# The server alone: no torch, and no root.
ARG BASE_IMAGE=python:3.11-slim
FROM ${BASE_IMAGE}

WORKDIR /src
# The dependencies come first, so that a change of the source keeps their layer.
COPY requirements/server.txt requirements/
RUN pip install --no-cache-dir --no-deps --requirement requirements/server.txt
COPY pyproject.toml README.md LICENSE ./
COPY client client
COPY server server
RUN pip install --no-cache-dir --no-deps .
COPY examples/worker.py examples/

# A new named volume takes its owner from this folder.
RUN useradd --uid 10001 --home-dir /var/cache/calibfeed --create-home calibfeed
USER 10001
WORKDIR /var/cache/calibfeed
ENV CALIBFEED_LISTEN=0.0.0.0:50051 \
    CALIBFEED_CACHE_DIR=/var/cache/calibfeed/cache \
    HF_HOME=/var/cache/calibfeed/hub
VOLUME /var/cache/calibfeed
EXPOSE 50051

HEALTHCHECK --interval=15s --timeout=10s --start-period=30s \
    CMD ["python", "-m", "calibfeed_server.health"]
ENTRYPOINT ["calibfeed"]
CMD ["serve"]
