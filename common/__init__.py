"""Plumbing that every training script shares. No model, optimizer or training loop lives here."""
