"""Comparisons, sweeps, their record and its report; timing and memory."""
