# A whole shared cluster on one Docker host. See docs/operations.md.
#
#   (umask 077; echo "COHORTQ_PASSWORD=$(openssl rand -hex 24)" > .env)
#   docker compose up --detach --scale node=4
#   docker compose exec --user alice --workdir /home/alice --env COHORTQ_URL= node cohortq run -- id
name: cohortq

x-worker: &worker
  build:
    context: .
    args:
      USERS: ${COHORTQ_USERS:-alice bob}
  init: true
  restart: unless-stopped
  environment: &admin-account
    COHORTQ_URL: redis://:${COHORTQ_PASSWORD:-}@redis:6379
  depends_on:
    redis:
      condition: service_healthy

services:
  redis:
    image: valkey/valkey:8
    user: valkey
    restart: unless-stopped
    environment:
      REDISCLI_AUTH: ${COHORTQ_PASSWORD:-}
    # The password goes in on stdin, so that no process has it as an argument.
    command:
      - sh
      - -ec
      - |
        : "$${REDISCLI_AUTH:?Set COHORTQ_PASSWORD in .env}"
        umask 077
        exec valkey-server - <<END
        requirepass "$$REDISCLI_AUTH"
        appendonly yes
        appendfsync always
        maxmemory-policy noeviction
        save ""
        tcp-keepalive 15
        END
    ports:
      - 127.0.0.1:${COHORTQ_PORT:-6390}:6379
    volumes:
      - redis:/data
    healthcheck:
      test: [CMD-SHELL, valkey-cli ping | grep -q PONG]
      interval: 2s
      start_period: 5m

  scheduler:
    <<: *worker
    command: [cohortq, worker, scheduler, --shared]
    deploy:
      replicas: 2

  projector:
    <<: *worker
    command: [cohortq, worker, projector]
    volumes:
      - archive:/var/lib/cohortq

  # Each node is named after its container. They share one host, so each is told how much of it to use.
  # Jobs run inside the container, and end when it stops or restarts. The worker is root, to run each as its owner.
  node:
    <<: *worker
    command: [cohortq, worker, node, --resources, "${COHORTQ_NODE_RESOURCES:-cpu=2}"]
    user: root
    environment:
      <<: *admin-account
      # The image's /var/lib/cohortq is the projector's, and the users' socket needs a folder of root's.
      COHORTQ_HOME: /var/lib/cohortq-node
      COHORTQ_SHARED: /var/lib/cohortq-node
    volumes:
      - homes:/home
    stop_grace_period: 5m
    deploy:
      replicas: 2

volumes:
  redis:
  archive:
  homes:
