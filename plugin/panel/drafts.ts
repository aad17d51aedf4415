import { useState } from 'react'

const drafts = new Map<string, unknown>()

/** Like `useState`, but the value survives an unmount, as during a reconnect or a change of view. */
export function useDraft<Value>(key: string, initialValue: Value): [Value, (value: Value) => void] {
  const [value, setValue] = useState(() => (drafts.has(key) ? (drafts.get(key) as Value) : initialValue))
  const saveDraft = (nextValue: Value) => {
    drafts.set(key, nextValue)
    setValue(nextValue)
  }
  return [value, saveDraft]
}

export const clearDrafts = () => drafts.clear()
