"""The dashboard's pages."""

from fastapi import FastAPI
from fastapi.staticfiles import StaticFiles

from evenhand_service.dashboard.routes import (
    actions,
    admin,
    editors,
    events,
    experiments,
    pages,
    sessions,
    sizing,
    unknown_pages,
)


def add_dashboard(app: FastAPI) -> None:
    for module in (sessions, admin, experiments, pages, events, editors, actions, sizing):
        app.include_router(module.router, include_in_schema=False)
    app.include_router(sessions.codes)
    app.add_exception_handler(404, unknown_pages.not_found)
    app.mount("/static", StaticFiles(packages=[("evenhand_service.dashboard", "static")]))
