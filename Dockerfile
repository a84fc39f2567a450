# docs/deploy.md is the guide to this file.

# The full image has the C compiler. Both stages need the same Python and the same Debian.
FROM python:3.13-trixie AS build
ARG EXTRAS=cloud,forecast,serve
WORKDIR /source
COPY pyproject.toml build_kernels.py README.md LICENSE ./
COPY src src
RUN python -m venv --without-pip /opt/memfit \
    && python -m pip --python /opt/memfit/bin/python install --no-cache-dir ".[${EXTRAS}]"

FROM python:3.13-slim-trixie
# The base image has no bytecode, and a plain user cannot add it, so every process would compile the standard
# library again. /models is open to any uid, as /var/tmp is.
RUN python -m compileall -q /usr/local/lib \
    && mkdir -m 1777 /models
COPY --from=build /opt/memfit /opt/memfit
ENV PATH=/opt/memfit/bin:$PATH \
    HF_HOME=/models \
    TMPDIR=/var/tmp

# Hub models to bake in, as `memfit serve` takes them. An image that has any never asks the hub.
ARG MODELS=""
RUN --mount=type=bind,source=deploy/bake.py,target=/run/bake.py \
    --mount=type=secret,id=hf_token \
    HF_TOKEN_PATH=/run/secrets/hf_token python /run/bake.py "${MODELS}" \
    && chmod -R a+rX /models
ENV HF_HUB_OFFLINE=${MODELS:+1}

# A number, so that Kubernetes can tell that it is not root. Any other works too, since none has a home.
USER 10001:10001
ENV XDG_CACHE_HOME=/var/tmp/cache
WORKDIR /data
EXPOSE 8080
ENTRYPOINT ["memfit"]
CMD ["--help"]
