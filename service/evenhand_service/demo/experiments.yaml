dimensions: [country]

metrics:
  search_ctr: {ratio: [click, exposure], where: {surface: search}}
  mrr: {rank: mrr, of: click}

layers:
  ranking:
    defaults: {model: gbdt}
    experiments:
      two-tower:
        hypothesis: Two-tower retrieval finds items that people are likelier to click.
        traffic: 0.6
        arms:
          - {name: control}
          - {name: two-tower, params: {model: two-tower}}
        mde: 0.08
        min_duration: 0s    # a real experiment waits a week, for the weekly cycle
        guardrails: {latency_p95: 0.10}
        metrics: [search_ctr, mrr]
      clickbait:
        hypothesis: A large model that rewrites titles raises clicks.
        traffic: 0.4
        arms:
          - {name: control}
          - {name: clickbait, params: {model: clickbait}}
        mde: 0.08
        min_duration: 0s
        guardrails: {latency_p95: 0.10}
        metrics: []

  presentation:
    defaults: {thumbnails: small}
    experiments:
      large-thumbnails:
        hypothesis: Larger thumbnails draw more clicks.
        traffic: 1.0
        arms:
          - {name: control}
          - {name: large, params: {thumbnails: large}}
        mde: 0.06
        min_duration: 0s
        metrics: [latency_p95]

  television:
    defaults: {confetti: false}
    experiments:
      confetti:
        hypothesis: An animation on new titles raises clicks.
        traffic: 1.0
        targeting: {app: tv}
        arms:
          - {name: control}
          - {name: confetti, params: {confetti: true}}
        mde: 0.08
        min_duration: 0s
        metrics: []
