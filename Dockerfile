# An image for any worker. For nodes, extend it with what your jobs need.
FROM python:3.13-slim AS build
COPY . /source
RUN python -m venv /opt/cohortq && /opt/cohortq/bin/pip install --no-cache-dir /source

FROM python:3.13-slim
COPY --from=build /opt/cohortq /opt/cohortq
RUN useradd --create-home cohortq && install -d -o cohortq -g cohortq -m 0700 /var/lib/cohortq
# The users of a shared cluster, whose jobs a root node runs as them. Add new ones at the end, so that uids stay.
ARG USERS=
RUN for user in $USERS; do useradd --create-home --shell /bin/bash "$user" || exit; done
ENV PATH=/opt/cohortq/bin:$PATH COHORTQ_HOME=/var/lib/cohortq
USER cohortq
WORKDIR /home/cohortq
CMD ["cohortq", "--help"]
