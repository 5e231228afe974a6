# One server and its cache:
#
#   export CALIBFEED_AUTH_TOKEN=$(openssl rand -hex 32)
#   docker compose up --detach --wait
#   export CALIBFEED_SERVER=127.0.0.1:50051
name: calibfeed

services:
  calibfeed:
    build:
      context: .
      args:
        BASE_IMAGE: ${BASE_IMAGE:-python:3.11-slim}
    command: ["serve"]
    environment:
      # Inside the container the server listens on every interface, which it refuses without a token.
      CALIBFEED_AUTH_TOKEN: ${CALIBFEED_AUTH_TOKEN:?set it to a secret, such as the output of openssl rand -hex 32}
      CALIBFEED_LOG_FORMAT: json
      # These are passed on only if they are set.
      CALIBFEED_ADMIN_TOKEN:
      CALIBFEED_CACHE_SIZE:
      HF_TOKEN:
    ports:
      - "127.0.0.1:50051:50051"
    volumes:
      - cache:/var/cache/calibfeed
    # Collects the build workers of a server that was killed.
    init: true
    restart: unless-stopped
    # Longer than --drain-seconds, so that calls end before Docker kills the server.
    stop_grace_period: 30s
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]

volumes:
  cache:
