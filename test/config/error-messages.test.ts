import { expect, test } from 'vitest'
import { readMainConfig } from '../../daemon/config/layers.ts'
import { createTestDirectory } from '../support/fixtures.ts'
import { writeFiles } from '../../scripts/harness/system.ts'

test.each([
  ['workspaceRoots:\n\t- /srv', /line 2 \(indent with spaces\)\.$/],
  ['port: 1\nport: 2', /line 2 \(remove one of the duplicates\)\.$/],
  ['port:21402', /line 1 .*a space after the colon\)\.$/],
  ['host: a\nport:21402', /line 2 .*a space after the colon\)\.$/],
  ['port:\u00a08091\nhost: a', /line 1 .*in ASCII/],
  ['host: a\nport：8091', /line 2 .*in ASCII/],
  ['authToken=hunter2\nhost: a', /line 1 .*a space after the colon\)\.$/],
  ['host: a\n  port: 1', /line 1 .*align the keys/],
  ['port: 1\nDEEPSEEK_API_KEY: hunter2', /line 2 .*where dsh starts.*dsh\/\.env/],
  ['apiKey: hunter2', /line 1 .*where dsh starts/],
  ['export DEEPSEEK_API_KEY=hunter2', /line 1 .*where dsh starts/],
])('the error for %j contains only the matching hint', (yaml, expectedHint) => {
  const readConfig = () => readMainConfig(writeFiles(createTestDirectory(), { 'config.yml': yaml }))
  expect(readConfig).toThrow(expectedHint)
  expect(readConfig).not.toThrow(/UTF-8|symbol|hunter2/)
})
