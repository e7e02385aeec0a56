# Traefik spreads requests over the nodes that have a config. Any node can serve any request.
http:
  routers:
    evenhand:
      rule: PathPrefix(`/`)
      service: evenhand
      middlewares: [retry]
  middlewares:
    # Traefik retries only a request that it could not send, so no event is logged twice.
    retry:
      retry: {attempts: 4}
  services:
    evenhand:
      loadBalancer:
        servers:
          - url: http://api-1:8000
          - url: http://api-2:8000
        serversTransport: evenhand
        healthCheck: {path: /readyz, interval: 1s, timeout: 900ms}
  serversTransports:
    evenhand:
      # A node closes an idle connection after 75 s. If it were the first to, a request could cross its close.
      forwardingTimeouts: {idleConnTimeout: 60s}
