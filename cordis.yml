# This entry accepts one optional key, `config: { home: DIR }`. All other settings are in the daemon's config.
- insert:
    - id: sidecar
      name: dsh-sidecar
