"""`evenhand dashboard`: prints a sign-in link."""

from evenhand_service.cli.admin_client import Admin, DataDir, Url
from evenhand_service.cli.output import say


def dashboard(url: Url = None, data_dir: DataDir = None) -> None:
    """Print a link that signs in to the dashboard. It works for ten minutes."""
    from evenhand_service.dashboard.session_tokens import sign_in_link

    admin = Admin(url, data_dir)
    say(sign_in_link(admin.url, admin.call("POST", "/v1/sign-in-code")["code"]))
