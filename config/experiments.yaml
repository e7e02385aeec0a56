# An example to start from: `evenhand serve --config config/experiments.yaml`. Every key is in docs/config.md.
dimensions: [country]

metrics: # ctr and latency_p95 are built in
  errors: {ratio: [error, exposure], better: lower}
  revenue: {sum: purchase, cap: 500}
  retained: {any: visit, window: {from: 7d, to: 14d}, better: higher}

layers:
  ranking:
    defaults: {model: gbdt-v7}
    experiments:
      two-tower:
        hypothesis: Two-tower retrieval finds items that people click more, at little cost in latency.
        traffic: 0.5
        arms:
          - {name: control}
          - {name: treatment, params: {model: two-tower-v1}}
        overrides: {qa-1: treatment}
        primary: ctr
        mde: 0.05
        guardrails:
          latency_p95: 0.10
          errors: {margin: 0.5, halt_only: true}
        warmup: 5m

  presentation:
    defaults: {slate_size: 10}
    experiments:
      longer-slate:
        traffic: 0.2
        arms:
          - {name: ten}
          - {name: twelve, params: {slate_size: 12}}
        targeting: {country: [US, DE], app_version: {version_gte: "4.10"}}
        primary: revenue
