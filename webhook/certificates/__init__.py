"""Issuance, rotation and distribution of the CA and the serving certificate."""
