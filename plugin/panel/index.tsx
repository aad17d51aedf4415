// The entry point of the section in dsh's web UI.
import { useEffect, useLayoutEffect, useRef, useState, useSyncExternalStore, type ComponentType } from 'react'
import { PANEL_CHANNEL, PANEL_METHOD, type PanelReply } from '../../shared/panel.ts'
import type { SendRequest } from './daemon-client.ts'
import { parseRoute } from './environment.tsx'
import { Panel } from './panel.tsx'
import { installStyles } from './styles/index.ts'
import { createTokenStore } from './token-store.ts'

/** The services of dsh's web UI that the panel uses. */
interface Context {
  slots: {
    inject(slot: string, register: () => unknown): unknown
    register(
      entry: { name: string; id: string; order: number; label: () => string },
      view: ComponentType,
    ): unknown
  }
  locale: { getSnapshot(): { active: string }; subscribe(listener: () => void): () => void }
  connection: {
    rpc: {
      call(
        channel: string,
        endpoint: string,
        payload: object,
        signal?: AbortSignal,
      ): Promise<{ ok: true; value: PanelReply } | { ok: false; error: { message: string } }>
    }
  }
}

const NAME = 'dsh-sidecar'
const SLOT = 'settings.section'
/** Sorts the section after dsh's built-in sections. */
const SECTION_ORDER = 50

const tokenStore = createTokenStore('dsh-sidecar.adminToken')

export const inject = ['slots', 'locale', 'connection']

export function apply({ slots, locale, connection }: Context): void {
  const send: SendRequest = async (request, signal) => {
    const result = await connection.rpc.call(PANEL_CHANNEL, PANEL_METHOD, request, signal)
    if (!result.ok) throw new Error(result.error.message)
    return result.value
  }
  const onLocaleChange = (listener: () => void) => locale.subscribe(listener)

  function Section() {
    const language = useSyncExternalStore(onLocaleChange, () => locale.getSnapshot().active)
    const [route, navigate] = useState('/tasks')
    const section = useRef<HTMLElement>(null)
    const isReview = parseRoute(route).id !== undefined
    useLayoutEffect(installStyles, [])
    // dsh's settings dialog is too narrow for a diff, so a review covers the window, in the top layer.
    useEffect(() => {
      if (!section.current) return
      section.current.popover = isReview ? 'manual' : null
      if (isReview) section.current.showPopover()
    }, [isReview])
    return (
      <section ref={section} className={isReview ? 'sidecar sc-page' : 'sidecar'} aria-label={NAME}>
        <Panel
          environment={{ isEmbedded: true, send, tokenStore, route, navigate: (next) => navigate(next) }}
          language={language}
        />
      </section>
    )
  }
  slots.inject(SLOT, () =>
    slots.register({ name: SLOT, id: NAME, order: SECTION_ORDER, label: () => NAME }, Section),
  )
}
