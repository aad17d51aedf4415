import { randomUUID } from 'node:crypto'
import type { Page } from 'playwright-core'
import { createLoginLink, launchChromium } from '../../harness/browser.ts'
import { bash, summary } from '../../harness/model.ts'
import { range, runSequentially, timeAction } from '../support/measure.ts'
import type { ModelThread } from '../support/model.ts'
import type { Comparison } from '../support/report.ts'
import { recordTemplate, seedTasks } from '../support/seed.ts'
import { startSidecar } from '../support/servers.ts'

const TASK_COUNT = 10_000
const FILE_COUNT = 20
/** The task replaces every line, so the diff has twice as many. */
const LINES_PER_FILE = 500
const ROUND_COUNT = 3
const SCROLL_STEP_COUNT = 20
const RESPONSIVE_MS = 1000

const buildSource = () =>
  range(LINES_PER_FILE)
    .map((line) => `export const value${line} = await load('old', { retries: ${line} }) // Line ${line}.\n`)
    .join('')

/** Scrolls by one screen per frame, and returns the duration of the longest frame. */
const measureLongestFrame = (page: Page) =>
  page.evaluate<number>(`(async () => {
    let longestMs = 0
    for (let step = 0; step < ${SCROLL_STEP_COUNT}; step++) {
      const startTime = performance.now()
      scrollBy(0, innerHeight)
      await new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)))
      longestMs = Math.max(longestMs, performance.now() - startTime)
    }
    return longestMs
  })()`)

/** The panel at /ui in headless Chromium. The times include Playwright's round trips. */
export async function benchmarkPanel(model: ModelThread): Promise<Comparison[]> {
  await using sidecar = await startSidecar(model)
  const { stack, probe } = sidecar
  const cwd = stack.createRepository(
    Object.fromEntries(range(FILE_COUNT).map((index) => [`file-${index + 10}.ts`, buildSource()])),
  )
  const task = await model.task(bash('sed -i s/old/new/ *.ts'), summary())
  await probe.runTask({ cwd, task, title: 'The oldest task' })
  const template = await recordTemplate(sidecar, model)
  await stack.daemon.stop()
  await seedTasks(stack.home, template, [{ sessionId: randomUUID(), cwd }], TASK_COUNT)
  await stack.daemon.start()

  await using browser = await launchChromium()
  const page = await browser.newPage({ viewport: { width: 1280, height: 900 } })
  const link = await createLoginLink(stack)
  await page.goto(link)
  await page.getByRole('table').waitFor()

  /** CSS selectors, because a query by role takes longer than the page on a long diff. */
  const timeUntilVisible = (selector: string, action: () => Promise<unknown>) =>
    timeAction(async () => {
      await action()
      await page.evaluate(`(async () => {
        while (!document.querySelector(${JSON.stringify(selector)})) await new Promise(requestAnimationFrame)
      })()`)
    })
  const session = await page.context().newCDPSession(page)
  await session.send('Performance.enable', { timeDomain: 'threadTicks' })
  /** The CPU time of the page's main thread since it was loaded. */
  const readPageCpuMs = async () => {
    const { metrics } = await session.send('Performance.getMetrics')
    return (metrics.find(({ name }) => name === 'TaskDuration')?.value ?? NaN) * 1000
  }
  const rounds = await runSequentially(ROUND_COUNT, async () => {
    await page.goto('about:blank')
    const openList = await timeUntilVisible('.sc-title', () => page.goto(link.split('?')[0] ?? ''))
    const openListCpu = await readPageCpuMs()
    const firstHref = await page.locator('.sc-title').first().getAttribute('href')
    const nextPage = await timeUntilVisible(`tbody:not(:has([href="${firstHref}"]))`, () =>
      page.getByText('Older').click(),
    )
    const search = await timeUntilVisible('tbody tr:only-child', () =>
      page.locator('[type=search]').fill('oldest task'),
    )
    const cpuBeforeDiff = await readPageCpuMs()
    const openDiff = await timeUntilVisible('.diff-line .token', () => page.locator('.sc-title').click())
    const openDiffCpu = (await readPageCpuMs()) - cpuBeforeDiff
    const scroll = await measureLongestFrame(page)
    const jump = await timeUntilVisible('.sc-file:last-of-type .token', () =>
      page.locator('.sc-file-list li:last-child button').click(),
    )
    return { openList, openListCpu, nextPage, search, openDiff, openDiffCpu, scroll, jump }
  })

  const list = `Panel, ${TASK_COUNT.toLocaleString('en-US')} tasks`
  const diff = `Panel, a diff of ${(2 * FILE_COUNT * LINES_PER_FILE).toLocaleString('en-US')} lines`
  const names = {
    openList: `${list}: load the page`,
    openListCpu: `${list}: load the page, browser CPU time`,
    nextPage: `${list}: next page`,
    search: `${list}: find the oldest by text, with the 200 ms typing delay`,
    openDiff: `${diff}: open the review`,
    openDiffCpu: `${diff}: open the review, browser CPU time`,
    scroll: `${diff}: longest frame while scrolling`,
    jump: `${diff}: go to the last file`,
  }
  return Object.entries(names).map(([key, name]) => ({
    name,
    unit: ' ms',
    sidecar: rounds.map((round) => round[key as keyof typeof names]),
    target: { text: `under ${RESPONSIVE_MS} ms`, isMet: (ms) => ms < RESPONSIVE_MS },
  }))
}
