import { CHECKS } from './invariants.ts'
import type { SoakReport } from './soak.ts'

const MAX_DETAILS_PER_CHECK = 5

function formatCounts<Item>(items: Item[], getKey: (item: Item) => string): string {
  return [...Map.groupBy(items, getKey)]
    .map(([key, group]) => `${key} ${group.length}`)
    .sort()
    .join(', ')
}

export function formatReport(report: SoakReport): string {
  const { outcomes, faults, violations, retryCount, deduplicated, seconds, artifactDirectory } = report
  const countOutcomes = (predicate: (outcome: SoakReport['outcomes'][number]) => unknown) =>
    outcomes.filter(predicate).length
  const filterViolations = (check: string) => violations.filter((violation) => violation.check === check)
  const rows = [
    ['tasks', outcomes.length, formatCounts(outcomes, ({ plan }) => plan.kind)],
    ['faults', faults.length, formatCounts(faults, ({ name }) => name.replace(/ \S+$|:.*/, ''))],
    ['  in recovery', faults.filter(({ isInRecovery }) => isInRecovery).length],
    ['cancels', countOutcomes(({ plan }) => plan.cancelAfterMs !== undefined)],
    ['calls retried', retryCount, `${deduplicated} deduplicated by idempotency key`],
    ['done', countOutcomes(({ result }) => result?.status === 'done')],
    ['  after a resume', countOutcomes(({ result }) => result?.status === 'done' && result.resumed > 0)],
    ['cancelled', countOutcomes(({ result }) => result?.status === 'cancelled')],
    ['past maxResumes', countOutcomes(({ result }) => result?.error?.includes('maxResumes'))],
    ['seconds', Math.round(seconds)],
    [],
    ...CHECKS.map((check) => [check, filterViolations(check).length]),
  ]
  return [
    ...rows.map(([label = '', value = '', note = '']) =>
      `${String(label).padEnd(17)}${String(value).padStart(6)}  ${note}`.trimEnd(),
    ),
    '',
    ...CHECKS.flatMap((check) =>
      filterViolations(check)
        .slice(0, MAX_DETAILS_PER_CHECK)
        .map(({ detail }) => `${check}: ${detail}`),
    ),
    artifactDirectory
      ? `FAILED. The home, working directories and logs are in ${artifactDirectory}`
      : 'Passed.',
  ].join('\n')
}
