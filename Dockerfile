# The locked image: a sandbox for --image, and a way to run the bridge itself. See docs/image.md.
ARG RUST_IMAGE=rust:1.95-bookworm
ARG PYTHON_IMAGE=python:3.12-slim-bookworm

FROM ${RUST_IMAGE} AS bridge
WORKDIR /source
COPY . .
RUN cargo install --locked --path . --root /out && rm -rf target

FROM ${PYTHON_IMAGE}
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates git procps \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 1000 --user-group --create-home --shell /bin/bash agent

# pip also compiles the bytecode, which a trial could not cache on its read-only root.
COPY uv-compat/requirements.lock /usr/local/share/pier-bridge/
RUN python -m pip install --no-cache-dir --require-hashes --only-binary :all: \
    --requirement /usr/local/share/pier-bridge/requirements.lock

COPY --from=bridge /out/bin/pier-bridge /usr/local/bin/

# Without these, litellm fetches its price list when imported and Harbor reports usage.
ENV LITELLM_LOCAL_MODEL_COST_MAP=True HARBOR_TELEMETRY=0
USER 1000:1000
WORKDIR /home/agent
ENTRYPOINT ["pier-bridge"]
