# The API, workers, PostgreSQL and S3 on one machine. See docs/deployment.md.
#
#   printf 'POSTGRES_PASSWORD=%s\nS3_SECRET=%s\n' $(openssl rand -hex 16) $(openssl rand -hex 16) > deploy/.env
#   docker compose -f deploy/compose.yaml up --build
name: qatforge

x-qatforge: &qatforge
  build: ..
  restart: unless-stopped
  # Longer than QATFORGE_STOP_SECONDS, so that a running job can store a checkpoint.
  stop_grace_period: 75s
  environment:
    QATFORGE_DATABASE_URL: postgresql://qatforge:${POSTGRES_PASSWORD:?}@postgres/qatforge
    QATFORGE_STORAGE_URL: s3://qatforge?endpoint=http://s3:8333
    AWS_ACCESS_KEY_ID: qatforge
    AWS_SECRET_ACCESS_KEY: ${S3_SECRET:?}
    HF_TOKEN:
    QATFORGE_HUB_TENANTS:
  networks: [default, state]
  depends_on:
    postgres: {condition: service_healthy}
    s3: {condition: service_healthy}

services:
  api:
    <<: *qatforge
    command: [serve, --host, 0.0.0.0, --workers, "0"]
    ports: ["${QATFORGE_PUBLISH:-127.0.0.1:8000}:8000"]

  worker:
    <<: *qatforge
    command: [worker]
    healthcheck: {disable: true}  # The image's check asks the API, which is not here.
    volumes: [work:/data]

  postgres:
    image: postgres:18
    restart: unless-stopped
    environment:
      POSTGRES_USER: qatforge
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?}
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, qatforge]
      interval: 5s
      start_period: 60s
    networks: [state]
    volumes: [postgres:/var/lib/postgresql]

  s3:
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    # The master, the volume and the filer ask for no key, so they stay on the container's loopback.
    command: >-
      server -dir=/data -ip=127.0.0.1 -volume.max=0 -master.volumePreallocate=false
      -s3 -s3.ip.bind=0.0.0.0 -s3.port.iceberg=0
    environment:
      AWS_ACCESS_KEY_ID: qatforge
      AWS_SECRET_ACCESS_KEY: ${S3_SECRET:?}
    healthcheck:
      # It also makes the bucket.
      test:
        - CMD-SHELL
        - >-
          wget -q --spider http://127.0.0.1:8333/healthz &&
          { echo s3.bucket.list | weed shell | grep -q qatforge ||
          echo s3.bucket.create -name qatforge | weed shell; }
      interval: 10s
      start_period: 120s
    networks: [state]
    volumes: [s3:/data]

networks:
  state: {internal: true}

volumes:
  work:
  postgres:
  s3:
