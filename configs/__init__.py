"""Gin opens a packaged file only if its folder is a regular package."""
