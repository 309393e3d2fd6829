"""One file per op family. Each holds its schemas, checks, references and wrappers."""
