// Checks every view of /ui with axe-core, and for horizontal overflow. If PANEL_SCREENSHOTS names a directory,
// it also saves a screenshot of each view there, in every language, color scheme and width.
import { join } from 'node:path'
import axe from 'axe-core'
import type { Page } from 'playwright-core'
import { beforeAll, expect, test } from 'vitest'
import {
  ask,
  bash,
  createHttpError,
  escalate,
  hold,
  say,
  summary,
  write,
} from '../../scripts/harness/model.ts'
import { initRepo, writeFiles } from '../../scripts/harness/system.ts'
import { useStack } from '../support/fixtures.ts'
import { usePanelPage } from './panel-page.ts'

const { PANEL_SCREENSHOTS } = process.env
const WIDTHS = [600, 1920, 1280]

const SOURCE = `import { setTimeout as sleep } from 'node:timers/promises'

/** Calls \`action\` until it succeeds. */
export async function retry(action, { attempts = 3, delayMs = 100 } = {}) {
  for (let attempt = 1; ; attempt++) {
    try {
      return await action()
    } catch (error) {
      if (attempt > attempts) throw error
      await sleep(delayMs)
    }
  }
}
`
const TEST_SOURCE = `import assert from 'node:assert'
import { mock, test } from 'node:test'
import { retry } from '../src/retry.mjs'

test('stops after the last attempt', async () => {
  const action = mock.fn(() => Promise.reject(new Error('busy')))
  await assert.rejects(retry(action, { delayMs: 1 }))
  assert.equal(action.mock.callCount(), 3)
})
`

const stack = useStack()
const ui = usePanelPage(stack)
const ids: Record<string, string> = {}

async function submitTask(name: string, args: object, ...script: Parameters<typeof stack.model.task>) {
  const { taskId } = await stack.call('task_inbox', { ...args, task: stack.model.task(...script) })
  return (ids[name] = taskId)
}

async function runTask(...args: Parameters<typeof submitTask>) {
  await stack.call('task_wait', { taskId: await submitTask(...args) })
}

beforeAll(async () => {
  const cwd = initRepo(
    writeFiles(join(stack.root, 'http-client'), { 'src/retry.mjs': SOURCE, 'a.test.js': '' }),
  )
  const isolated = { cwd, isolate: true }
  await runTask(
    'done',
    {
      ...isolated,
      title: 'Fix the off-by-one in retry(), and add backoff',
      verify: 'node --test --test-reporter=dot',
    },
    'retry() calls its action once too often. Fix that, double the delay after each attempt, and add a test.',
    bash('grep -rn attempts src'),
    bash(`sed -i 's/> att/>= att/; s/(delayMs)/(delayMs * 2 ** (attempt - 1))/' src/retry.mjs`),
    write('test/retry.test.mjs', TEST_SOURCE),
    summary(
      { changes: 'src/retry.mjs and a new test', verification: 'node --test' },
      'The loop compared with `>` instead of `>=`, so it made **four** calls for `attempts: 3`. The delay now doubles.',
    ),
  )
  await runTask(
    'failed',
    {
      ...isolated,
      title: '升级依赖并修复所有失败的测试，同时保持公开接口不变',
      verify: 'echo 2 tests failed; false',
      verifyRetries: 0,
    },
    bash('rm a.test.js'),
    summary({ leftovers: '还有两个测试失败。' }, '已完成一部分：\n\n- 删除了过时的测试\n- 其余部分待确认'),
  )
  const commands = ['echo "# Retry" > README.md', 'printf "# Retry\\n\\nUse retry().\\n" > README.md', 'true']
  await runTask(
    'candidates',
    {
      cwd,
      title: 'Write a README',
      candidates: 3,
      verify: 'test -e README.md',
      verifyRetries: 0,
      dependsOn: [ids.done],
    },
    () => bash(commands.shift() ?? ''),
    summary({ changes: 'Added README.md' }),
  )
  await runTask('release', {
    ...isolated,
    title: 'Prepare the release',
    dependsOn: [ids.candidates, ids.failed],
  })
  await runTask('approval', { ...isolated, title: 'Publish the package' }, escalate('npm publish --dry-run'))
  await runTask('question', { ...isolated, title: 'Add a cache' }, ask('Which store?', 'SQLite', 'Redis'))
  const barrier = hold()
  await submitTask(
    'running',
    { ...isolated, title: 'Document the options' },
    bash('cat src/retry.mjs'),
    barrier,
    say('Done.'),
  )
  await barrier.reached
  stack.model.fault = () => createHttpError(402, 'Insufficient Balance')
  await runTask('held', { ...isolated, title: 'Remove dead code' }, say('Done.'))
})

/** Each view has a route, a selector that appears when it has loaded, and optionally a button to click. */
const listViews = (): Record<string, [route: string, selector: string, button?: string]> => ({
  tasks: ['/tasks', '.sc-tasks'],
  attention: ['/attention', '.sc-section + .sc-section .sc-tasks'],
  review: [`/tasks/${ids.done}`, '.diff-unified .token'],
  split: [`/tasks/${ids.done}`, '.diff-split .token', '.sc-section [aria-pressed=false]'],
  failed: [`/tasks/${ids.failed}`, '.sc-file'],
  dialog: [`/tasks/${ids.failed}`, 'dialog', '.sc-actions button:nth-child(2)'],
  running: [`/tasks/${ids.running}`, '.sc-lines li'],
  plan: [`/plans/${ids.done}`, '.sc-section:nth-of-type(3) .sc-stage'],
  candidates: [`/tasks/${ids.candidates}`, '.sc-card .sc-file', '.sc-section:has(> .sc-side-by-side) button'],
  server: ['/server', '.sc-table'],
  settings: ['/settings', '.sc-field'],
})

async function checkView(page: Page, name: string, variant: string) {
  for (const width of WIDTHS) {
    await page.setViewportSize({ width, height: 900 })
    expect(await page.evaluate('document.documentElement.scrollWidth'), `${name} at ${width} px`).toBe(width)
    if (PANEL_SCREENSHOTS)
      await page.screenshot({
        path: join(PANEL_SCREENSHOTS, `${name}-${variant}-${width}.png`),
        fullPage: true,
      })
  }
  const { violations } = await page.evaluate<axe.AxeResults>('axe.run({ resultTypes: ["violations"] })')
  expect
    .soft(
      violations.map(
        ({ id, impact, nodes }) => `${id} (${impact}): ${nodes[0].html} ${nodes[0].failureSummary}`,
      ),
      name,
    )
    .toEqual([])
}

const VARIANTS = [
  ['en-US', 'light'],
  ['zh-CN', 'dark'],
  ...(PANEL_SCREENSHOTS ? [['en-US', 'dark'] as const, ['zh-CN', 'light'] as const] : []),
] as const

test.each(VARIANTS)(
  'every view is accessible and fits the window, in %s and %s',
  async (locale, colorScheme) => {
    const page = await ui.openLoggedInPage({ locale, colorScheme })
    await ui.openRoute('/server', page)
    await page.evaluate(axe.source)
    for (const [name, [route, selector, button]] of Object.entries(listViews())) {
      await ui.openRoute(route, page)
      if (button) await page.locator(button).click()
      await page.locator(selector).first().waitFor()
      await checkView(page, name, `${locale}-${colorScheme}`)
    }
    await page.evaluate('localStorage.clear(), dispatchEvent(new Event("storage"))')
    await page.locator('[type=password]').waitFor()
    await checkView(page, 'login', `${locale}-${colorScheme}`)
  },
)

test('the attention view has the prompts, the outage, unapplied work and failures', async () => {
  await ui.openRoute('/attention')
  for (const text of ['Approve bash?', 'Which store?', /on hold since.*Insufficient Balance/])
    await ui.waitForText(text)
  await ui.waitForText('Fix the off-by-one', ui.page.getByRole('region', { name: 'Unapplied work' }))
  await ui.waitForText('升级依赖', ui.page.getByRole('region', { name: 'Failures' }))
})
