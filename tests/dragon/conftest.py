import pytest


@pytest.fixture
def no_plots(monkeypatch):
    """Drawing loss.png takes longer than a tiny run."""
    monkeypatch.setattr("common.metrics.draw_losses", lambda *args: None)
