# One server and its cache. docs/deploying.md describes the profiles `demo` and `cluster`.
#
#   export CALIBFEED_AUTH_TOKEN=$(openssl rand -hex 32)
#   docker compose up --detach --wait
#   export CALIBFEED_SERVER=127.0.0.1:50051
name: calibfeed

x-image: &image
  build:
    context: .
    args:
      BASE_IMAGE: ${BASE_IMAGE:-python:3.11-slim}
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

# In its container a server listens on every interface, which it refuses to do without a token.
x-token: &token
  CALIBFEED_AUTH_TOKEN: ${CALIBFEED_AUTH_TOKEN:?set it to a secret, such as the output of openssl rand -hex 32}

x-server-variables: &server-variables
  <<: *token
  CALIBFEED_LOG_FORMAT: json
  # These are passed on only if they are set.
  CALIBFEED_ADMIN_TOKEN:
  CALIBFEED_CACHE_SIZE:
  CALIBFEED_UPLOAD_SECONDS:
  HF_TOKEN:

x-server: &server
  <<: *image
  command: ["serve"]
  restart: unless-stopped
  # Longer than --drain-seconds, so that calls end before Docker kills the server.
  stop_grace_period: 30s

x-s3-keys: &s3-keys
  AWS_ACCESS_KEY_ID: calibfeed
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET:-${CALIBFEED_AUTH_TOKEN}}

x-replica: &replica
  <<: *server
  profiles: [cluster]
  environment:
    <<: [*server-variables, *s3-keys]
    CALIBFEED_LEDGER: redis://valkey:6379
    CALIBFEED_LEDGER_PASSWORD: &valkey-password ${VALKEY_PASSWORD:-${CALIBFEED_AUTH_TOKEN}}
    CALIBFEED_STORE: s3://calibfeed/tables
    CALIBFEED_STORE_SIZE:
    AWS_ENDPOINT_URL: http://s3:8333
    AWS_REGION: us-east-1
    AWS_EC2_METADATA_DISABLED: "true"
  networks:
    default:
      aliases: [replicas]
    storage:
  depends_on:
    valkey: { condition: service_healthy }
    s3: { condition: service_healthy }

x-worker: &worker
  <<: *image
  profiles: [demo]
  entrypoint: ["python", "/src/examples/worker.py"]
  healthcheck: { disable: true }
  depends_on:
    calibfeed: { condition: service_healthy }

x-worker-variables: &worker-variables
  <<: *token
  CALIBFEED_SERVER: ${DEMO_SERVER:-calibfeed:50051}
  WORLD_SIZE: "4"

services:
  calibfeed:
    <<: *server
    environment: *server-variables
    ports: ["127.0.0.1:50051:50051"]
    volumes: ["cache:/var/cache/calibfeed"]

  worker-0: { <<: *worker, environment: { <<: *worker-variables, RANK: "0" } }
  worker-1: { <<: *worker, environment: { <<: *worker-variables, RANK: "1" } }
  worker-2: { <<: *worker, environment: { <<: *worker-variables, RANK: "2" } }
  worker-3: { <<: *worker, environment: { <<: *worker-variables, RANK: "3" } }

  replica-1:
    <<: *replica
    ports: ["127.0.0.1:50052:50051"]
    volumes: ["replica-1:/var/cache/calibfeed"]

  replica-2:
    <<: *replica
    ports: ["127.0.0.1:50053:50051"]
    volumes: ["replica-2:/var/cache/calibfeed"]

  valkey:
    profiles: [cluster]
    image: valkey/valkey:9.1.0
    # A claim that is lost, to a restart or to eviction, fails its job.
    command:
      [
        valkey-server, --dir, /data, --appendonly, "yes", --maxmemory-policy, noeviction,
        --requirepass, *valkey-password,
      ]
    environment:
      REDISCLI_AUTH: *valkey-password
    healthcheck:
      test: [CMD, valkey-cli, ping]
      interval: 5s
    networks: [storage]
    volumes: ["valkey:/data"]
    restart: unless-stopped

  s3:
    profiles: [cluster]
    image: chrislusf/seaweedfs:4.18
    entrypoint: [weed]
    # Only the S3 port asks for keys, so the others stay inside the container.
    command:
      - server
      - -dir=/data
      - -ip=127.0.0.1
      - -ip.bind=127.0.0.1
      - -master.peers=none
      - -master.telemetry=false
      - -master.volumeSizeLimitMB=1024
      - -volume.max=1024
      - -volume.preStopSeconds=0
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.port.iceberg=0
    environment: *s3-keys
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8333/healthz"]
      interval: 5s
      start_period: 60s
    networks: [storage]
    volumes: ["s3:/data"]
    restart: unless-stopped

networks:
  # Only the replicas reach Valkey and S3.
  storage:
    internal: true

volumes:
  cache:
  replica-1:
  replica-2:
  valkey:
  s3:
