import { expect, test } from 'vitest'
import { FAULTS } from '../../scripts/harness/soak/faults.ts'
import { runSoak } from '../../scripts/harness/soak/soak.ts'

const MAX_RUNS = 4

test(
  'a short soak test with every task type and fault type violates no invariant',
  { timeout: MAX_RUNS * 180_000 },
  async () => {
    const faultNames = Object.keys(FAULTS)
    let hasResumed = false
    // Fault timing is nondeterministic. Repeat with the next seed until a dsh crash has interrupted a turn.
    for (let seed = 1; seed <= MAX_RUNS && !hasResumed; seed++) {
      const { violations, outcomes, faults } = await runSoak({
        seed,
        taskCount: 63,
        faultCount: faultNames.length,
      })

      expect(violations).toEqual([])
      expect(faults.map(({ name }) => name).sort()).toEqual(faultNames.sort())
      expect(outcomes.filter(({ result }) => result)).toHaveLength(63)
      hasResumed = outcomes.some(({ result }) => result?.status === 'done' && result.resumed > 0)
    }
    expect(hasResumed).toBe(true)
  },
)
