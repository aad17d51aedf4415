import { defineConfig } from 'vitest/config'

const buildTimeouts = (timeoutMs: number) => ({
  testTimeout: timeoutMs,
  hookTimeout: timeoutMs,
  expect: { poll: { timeout: timeoutMs / 2, interval: 25 } },
})

export default defineConfig({
  test: {
    globalSetup: 'test/support/global-setup.ts',
    projects: [
      {
        extends: false,
        test: {
          name: 'main',
          include: ['test/**/*.test.ts'],
          exclude: ['test/system/**'],
          // On two cores vitest defaults to one worker. Three workers saturate both cores.
          maxWorkers: 3,
          ...buildTimeouts(60_000),
        },
      },
      {
        extends: false,
        test: { name: 'system', include: ['test/system/**/*.test.ts'], ...buildTimeouts(300_000) },
      },
    ],
  },
})
