"""The paper's tables and figures. paper/ holds its published numbers (arXiv 2211.17192)."""
