# DeepSeek's current models, which are newer than the pinned dsh.

- id: llm-deepseek
  config:
    models:
      - { id: deepseek-flash, name: DeepSeek-V4.1-Flash, contextWindow: 1048576 }
      - { id: deepseek-v4-pro, name: DeepSeek-V4-Pro, contextWindow: 1048576 }
      - id: deepseek-v4-flash
        name: DeepSeek-V4-Flash
        description: An alias that DeepSeek may withdraw. Use deepseek-flash.

- id: agent-default-model
  config: { provider: deepseek-official, model: deepseek-flash }

- id: web-search-deepseek
  config: { apiKeyEnv: DEEPSEEK_API_KEY, model: deepseek-flash }
