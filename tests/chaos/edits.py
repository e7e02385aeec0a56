"""Config changes, made as an operator makes them: read, change, and apply unless another came first."""

_FRESH = {"Connection": "close"}


def read(node):
    return node.get("/v1/config").json()


def put(node, config):
    """Returns the response, whatever its status."""
    return node.admin.put("/v1/config", json=config, headers=_FRESH | {"If-Match": f'"{config["version"]}"'})


def experiment(config, name):
    return next(
        each["experiments"][name] for each in config["layers"].values() if name in each["experiments"]
    )


def ramp(config, step=0.005):
    ramped = experiment(config, "ramped")
    ramped["traffic"] = min(1, round(ramped["traffic"] + step, 4))
    # Even at full traffic it is then a change.
    ramped["description"] = f"After version {config['version']}, by {step}"
    return config


def halt(node):
    node.admin.post("/v1/experiments/restarted/halt", headers=_FRESH).raise_for_status()


def restart(config):
    restarted = experiment(config, "restarted")
    restarted |= {"phase": restarted.get("phase", 1) + 1, "status": "running"}
    return config
