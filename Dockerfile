FROM python:3.11-slim AS build
WORKDIR /source
COPY . .
RUN python -m venv --without-pip /opt/evenhand \
    && pip --python /opt/evenhand/bin/python install --no-cache-dir --constraint requirements.lock .

FROM python:3.11-slim
COPY --from=build /opt/evenhand /opt/evenhand
# A new volume takes its owner from the directory that it is mounted on.
RUN useradd --uid 10001 --no-create-home evenhand && install -d -o evenhand /data /archive
USER 10001
ENV PATH=/opt/evenhand/bin:$PATH
ENV EVENHAND_HOST=0.0.0.0
ENV EVENHAND_PORT=8000
ENV EVENHAND_DATA_DIR=/data
VOLUME /data
EXPOSE 8000
HEALTHCHECK --interval=5s --timeout=3s --start-period=30s CMD ["python", "-c", \
    "import http.client, os; c = http.client.HTTPConnection('127.0.0.1', int(os.environ['EVENHAND_PORT'])); c.request('GET', '/healthz'); assert c.getresponse().status == 200"]
ENTRYPOINT ["evenhand"]
CMD ["serve"]
