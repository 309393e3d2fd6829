# From the repository's root: docker build -f docker/sglang.Dockerfile -t kvq-sglang .
ARG SGLANG_VERSION=v1.0.1
FROM lmsysorg/sglang:${SGLANG_VERSION}

RUN --mount=type=bind,target=/src /src/docker/install.sh /src

EXPOSE 30000
# SGLang binds loopback by default, which no published port reaches. A later --host overrides this.
ENTRYPOINT ["kvq", "serve", "--engine", "sglang", "--host=0.0.0.0"]
