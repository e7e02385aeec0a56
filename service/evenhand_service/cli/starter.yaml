# Check this file with `evenhand config validate FILE`, and preview an edit with `evenhand config plan FILE`.

# The request attributes that are logged. Results can be broken down by them.
dimensions: [country]

# ctr (clicks per exposure) and latency_p95 are built in. Others are made from the events that you send.
metrics:
  errors: {ratio: [error, exposure], better: lower}
  revenue: {sum: purchase, cap: 500} # per user, and at most 500 of each

# A user is in at most one experiment of a layer. Layers are independent, so use one for each thing you tune.
layers:
  ranking:
    defaults: {model: popular} # served to everyone outside an experiment
    experiments:
      personal-ranking:
        hypothesis: Ranking by a user's own tastes gets more clicks than ranking by popularity.
        traffic: 0.5 # the share of the layer; you can raise it later, and nobody changes arm
        arms: # the first is the control
          - {name: control}
          - {name: treatment, params: {model: personal}}
        primary: ctr # decides the verdict
        mde: 0.05 # the smallest lift worth detecting: 5%
        min_duration: 7d # a whole week, so that weekdays and weekends both count
        guardrails: # clear harm past these margins halts the experiment
          latency_p95: 0.10
          errors: {margin: 0.5, halt_only: true}
        warmup: 5m # guardrails leave out the first five minutes, while caches are cold
        # targeting: {country: [US, DE], app_version: {version_gte: "4.10"}}
        # overrides: {my-test-user: treatment} # served, and never analysed
        # phase: 2 # raise it to change the arms or the question, and start afresh

  presentation:
    defaults: {slate_size: 10}
