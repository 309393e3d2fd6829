# From the repository's root: docker build -f docker/vllm.Dockerfile -t kvq-vllm .
ARG VLLM_VERSION=v0.36.0
FROM vllm/vllm-openai:${VLLM_VERSION}

RUN --mount=type=bind,target=/src /src/docker/install.sh /src

EXPOSE 8000
ENTRYPOINT ["kvq", "serve"]
