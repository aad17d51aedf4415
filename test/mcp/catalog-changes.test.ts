import { expect, test } from 'vitest'
import { useStack } from '../support/fixtures.ts'
import { waitUntil } from '../../scripts/harness/system.ts'
import { subscribeToUpdates, readJson } from './clients.ts'

const stack = useStack({ dsh: { web: true } })

const setDshDefaultModel = (model: string) =>
  stack.dsh.callApi('settings.update', {
    ns: 'agent-default-model',
    patch: { provider: 'deepseek-official', model },
  })

test("a subscriber is notified when dsh's default model changes", async () => {
  const { notifications } = await subscribeToUpdates(stack, '2026', ['dsh://models'])
  await setDshDefaultModel('deepseek-v4-pro')
  await waitUntil(() => notifications.includes('dsh://models'))
  expect((await readJson(stack, 'dsh://models')).default.model).toBe('deepseek-v4-pro')
})
