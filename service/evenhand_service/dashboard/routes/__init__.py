"""The dashboard's pages."""

from fastapi import FastAPI
from fastapi.staticfiles import StaticFiles

from evenhand_service.dashboard.routes import actions, admin, events, experiments, pages, sessions, sizing


def add_dashboard(app: FastAPI) -> None:
    for module in (sessions, admin, experiments, pages, events, actions, sizing):
        app.include_router(module.router, include_in_schema=False)
    app.include_router(sessions.codes)
    app.mount("/static", StaticFiles(packages=[("evenhand_service.dashboard", "static")]))
