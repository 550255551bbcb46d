"""Simulation-based calibration (SBC; Talts et al. 2018, Modrák et al. 2023)."""
