"""The paper's raw features and their amino-acid encoding."""
