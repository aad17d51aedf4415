# Turns dsh's base bundle into a host for agents, with no UI. Other model providers stay usable.

- id: system-prompt
  config:
    persona: You are a coding agent on the model {{model}}, working in {{cwd}}.

- insert:
    - { id: code-runtime, name: '@deepseek-ai/dsh-code-runtime-worker-thread' }
    - { id: storage, name: '@deepseek-ai/dsh-storage' }
    - id: storage-json
      name: '@deepseek-ai/dsh-storage-json'
      config:
        root: !!js dshHomePath('storages')
    - { id: storage-domain, name: '@deepseek-ai/dsh-storage-domain', config: { backend: json } }
    - { id: workspace, name: '@deepseek-ai/dsh-workspace' }
    # dsh gives its shipped presets only to a row with this id.
    - { id: agent-presets, name: '@deepseek-ai/dsh-agent-presets', config: { default: standard } }

# These serve only a UI. Model-made titles would also cost a request for each session.
- { id: hmr, disabled: true }
- { id: typert, disabled: true }
- { id: typert-loader, disabled: true }
- { id: typert-gateway, disabled: true }
- { id: command-feedback, disabled: true }
- { id: command-goal, disabled: true }
- { id: session-title-llm, disabled: true }

# Each agent gets these from its preset.
- { id: tool-bash, disabled: true }
- { id: tool-pwsh, disabled: true }
- { id: tool-jobs, disabled: true }
- { id: tool-fs, disabled: true }
- { id: tool-fs-search, disabled: true }
- { id: tool-str-replace-editor, disabled: true }
- { id: skill-filesystem, disabled: true }
- { id: tool-skill, disabled: true }
- { id: tool-goal, disabled: true }
- { id: plan-mode, disabled: true }
- { id: compaction-basic, disabled: true }
- { id: command-compact, disabled: true }
- { id: tool-result-pruner, disabled: true }
- { id: tool-subagent-control, disabled: true }
- { id: tool-subagent-list-agents, disabled: true }
- { id: tool-subagent, disabled: true }
- { id: tool-subagent-fork, disabled: true }
- { id: workflow-worker-thread, disabled: true }
- { id: tool-workflow, disabled: true }
- { id: tool-ralph, disabled: true }
- { id: agent-instructions, disabled: true }
- { id: tool-todo, disabled: true }
- { id: tool-web, disabled: true }
